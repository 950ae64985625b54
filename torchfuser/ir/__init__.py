"""The data that the stages exchange: sizes, indices, expressions, tensors and loop nests."""
