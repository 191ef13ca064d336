"""What an algorithm is written against: its base classes, and the batches that its losses see."""
