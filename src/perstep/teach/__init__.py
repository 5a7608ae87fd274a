"""Stages that turn episodes and their feedback into lessons: pairs, rewrites and examples.

Recipes name them as `perstep.teach.module:name`. By what they learn from:

| Ratings and outcomes | `selecting`, `follow_ups`, `engagement` |
| Values of rival steps or episodes | `pairing`, `forking`, `grading`, `mutual`, `cooperating` |
| Comments | `conditioning`, `self_critique`, `refining`, `scoping`, `difficulty`, `experience` |
| Several attempts at one task | the package `attempts` |
| A critic that learns too | `critics`, then `revising`, then `review_credit`; `meta_rewarding` |
| A step that is done again | `advising`, `correctors`, `reflecting`, `foresight` |
| A teacher that is told more | `notes`, `hints`, `teacher`, `reweighting` |
| Demonstrations | `demonstrations`, `synthesising` |

`labelling` makes what judges are trained on, and `facts` is a judge. `comments`, `drafts` and
`seeds` hold only helpers.
"""
