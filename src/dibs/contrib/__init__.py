"""Ways to use dibs from other frameworks. Each needs its extra."""
