"""Starting runs in a workspace, comparing and chaining them, and using what they stored."""
