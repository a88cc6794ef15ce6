"""What several test files share. It needs pytest and the checkout, and is not in the wheel."""
