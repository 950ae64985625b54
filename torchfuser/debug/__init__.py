"""What the compiler tells its users about itself."""
