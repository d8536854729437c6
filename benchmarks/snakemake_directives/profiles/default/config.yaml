set-threads:
  python_script: 1
set-resources:
  environment:
    disk_mb: 20
