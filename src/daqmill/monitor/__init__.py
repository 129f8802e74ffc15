"""What people see of a builder, and how they steer it: status, metrics, the page and the report."""
