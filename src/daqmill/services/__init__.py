"""The seven services. Each imports the library, and none imports another."""
