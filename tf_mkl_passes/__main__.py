from .cli import main

main(prog_name="tf-mkl-passes")
