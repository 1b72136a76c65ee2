"""Credit rules, losses and the optimiser step. Shapes: B rows, T completion positions."""
