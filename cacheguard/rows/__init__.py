"""What a query depends on and what a write ends, for any ORM. Start at connection.py."""
