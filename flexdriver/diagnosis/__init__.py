"""status, explain and doctor. They read a picture of the cluster, and change nothing."""
