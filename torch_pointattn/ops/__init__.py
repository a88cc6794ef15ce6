"""A module per family of operators. Importing one completes their registration."""
