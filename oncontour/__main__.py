from oncontour.cli import app

app(prog_name="oncontour")
