"""`octavo bench`: checks and times fixed workloads against floors, targets and peers."""
