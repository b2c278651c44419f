"""From a model's name to its weights: choosing files, reading their headers, fetching, and the quantized copy.

Start at obtain.py. What is served is a function of one commit's files, which never change once they are on disk.
"""
