"""What `dibs worker` and Django's `dibs_worker` share. It is not public: see `dibs.worker` for what is."""
