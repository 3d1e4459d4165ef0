"""What we tell the user: findings, the catalogue that explains them, and errors."""
