"""The one-writer rule. It knows neither Kubernetes nor a front end, and asks only `ports`."""
