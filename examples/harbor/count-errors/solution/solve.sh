#!/bin/bash
awk '$3 >= 500' access.log | wc -l > count.txt
