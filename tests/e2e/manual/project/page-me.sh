#!/bin/sh
echo "a fault in $1"
