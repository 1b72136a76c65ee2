"""An adapter merged into its model, with a card that is safe to publish."""
