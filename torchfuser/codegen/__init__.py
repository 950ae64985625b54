"""Loop nests to Triton source, and execution plans to Python source."""
