"""A run's own data: the flags that it reads and the files that it leaves."""
