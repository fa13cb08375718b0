"""The CSI front end. It only translates: the core does the work."""
