"""The suite that holds every backend to the reference. Importing this package loads none of it."""
