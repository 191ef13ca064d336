"""The stored format: safetensors with a JSON header, written atomically."""
