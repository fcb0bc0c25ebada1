"""What we draw. Everything has a text form, and HTML that suits light and dark themes."""
