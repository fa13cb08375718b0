"""What was written against the release keeps working, and what the release stored opens whole.

release/ is what the release itself said and stored; see record.py. Never edit it to make a test pass.
Only private.py may follow the driver's private modules when they change.
"""
