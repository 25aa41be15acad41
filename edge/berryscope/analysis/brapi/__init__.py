"""Plot download from, and observation upload to, a BrAPI v2 breeding database such as Breedbase."""
