apiVersion: v2
name: sites
description: An operator with a webhook. Its code is in sites.py.
version: 0.1.0
