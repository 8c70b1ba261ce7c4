"""What moves elements without changing them: shapes, joins, subscripts and assignment."""
