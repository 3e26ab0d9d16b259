apiVersion: v2
name: store
version: 0.1.0
description: An ordinary chart, with nothing in it for vknode
