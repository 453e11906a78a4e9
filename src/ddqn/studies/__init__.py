"""Many runs, on this machine or a Ray cluster."""
