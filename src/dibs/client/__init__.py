"""The queue by task name: `Client`, `AsyncClient`, and the work behind their methods."""
