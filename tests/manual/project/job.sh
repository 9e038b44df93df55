python fedavg.py
