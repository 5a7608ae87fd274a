"""An OpenAI-compatible endpoint, for programs that own their loop.

`endpoint` reads each request as an `Ask`, in the dialect of `completions` or `responses`, and hands
it to a backend. That is the `local` engine or a `proxy`, whose answers the `recorder` turns into
episodes; or in training an `agent`, to which the request is an environment's observation.
"""
