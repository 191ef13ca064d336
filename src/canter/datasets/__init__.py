"""`Dataset`, and the ways of making one: from tables, Minari, batches, or a teacher's play."""
