"""One short file for each method that ReliaMatch is compared with: its loss and its settings."""
