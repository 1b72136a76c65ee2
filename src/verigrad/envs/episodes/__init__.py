"""What answers the model between its turns: tools and environments."""
