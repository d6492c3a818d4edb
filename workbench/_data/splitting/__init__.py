"""The seeded, stratified split into training, validation and test rows, which keeps related samples in one part."""
