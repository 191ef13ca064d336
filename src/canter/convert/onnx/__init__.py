"""Export to ONNX. The one definition of a network is run on arrays that record what is done to them."""
