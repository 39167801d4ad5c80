"""What a program's steps are, what they cost, and whether they are right."""
