from agent_reach.server.command import serve

serve(prog_name="python -m agent_reach.server")
