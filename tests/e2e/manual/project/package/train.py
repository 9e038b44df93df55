import runpy

runpy.run_path("fedavg.py", run_name="__main__")
