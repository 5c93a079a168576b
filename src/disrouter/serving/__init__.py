"""A finished run as a cascade that answers new questions.

One chat request goes through these files in turn:

app          checks it, and gives it a worker thread
chat         reads its body into a `RouteRequest`, which is in `request`
cascade      words it (`wording`), sets its weights (`live_router`) and paces its budget (`bill`)
session      asks members for their confidences until one answers; its `meter` prices the calls
member       makes each call, through a `scheduler` or a server's client
exchange     sends the reply, whole or as a stream

It goes to a `successor` if the next member is in another process, and through `passthrough` if it
has tools. A run writes a `cascade_file`, which is loaded from a `source`, and which `export` makes
into a folder.
"""
