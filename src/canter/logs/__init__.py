"""`Dataset`, and the ways of making one: from a CSV file, Minari, batches, or a teacher's play."""
