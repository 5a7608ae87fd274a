"""The name by which a stage calls each built-in part. Where a part is kept may change."""

from perstep.judges import JUDGES

_BY_MODULE = {  # `name=function` where the two differ
    "rollout": {
        "rollout.calibration": "calibrated_noise",
        "rollout.curricula": "frontier head_start",
        "rollout.recall": "recall",
        "rollout.resampling": "dynamic_sampling uncertainty_resampling",
        "teach.attempts.feedback_first": "feedback_first",
        "teach.synthesising": "demonstrations",
    },
    "search": {
        "policies.adapting": "adapting=Adapting",
        "search.beam": "beam dvts",
        "search.bes": "bes",
        "search.best_first": "best_first",
        "search.gates": "block review stop",
        "search.greedy": "greedy",
        "search.helix": "helix",
        "search.mcts": "mcts",
        "search.memories": "banks plan_and_check",
        "search.previews": "edited_beam ping_pong",
        "search.revising": "check_early correct refeed refine",
        "search.routing": "route",
        "search.sampling": "best_of_n step_best_of_n",
        "search.steering": "guide replan",
        "search.voting": "vote",
        "search.wandering": "wander",
        "teach.correctors": "corrected",
    },
    "optimize": {
        "optimize.climbing": "contrast govern pool replay",
        "optimize.duels": "duel",
        "optimize.memory": "remember",
        "optimize.pareto": "gepa",
        "optimize.trees": "beam tree",
    },
    "judge": {
        "judges.rollouts": "rollout_value=value",
        "learn.critic": "critic=value",
        "teach.facts": "facts",
        "teach.follow_ups": "retrospection",
        "teach.forking": "key_segment",
        "teach.hints": "solved",
        "teach.labelling": "grounded inherited self_verified",
        "teach.reflecting": "actor",
    },
    "transform": {
        "judges.splitting": "split",
        "learn.labels": "ended labelled paired rated",
        "learn.mirroring": "implied",
        "learn.verdicts": "gains verdicts",
        "rollout.expand": (
            "after_failures at_errors at_every_turn at_uncertain_turns by_entropy candidates"
        ),
        "rollout.recall": "forget",
        "teach.advising": "second_tries",
        "teach.attempts.best": "best_retries passing_over_failing relabelled",
        "teach.attempts.distilling": "second_attempts",
        "teach.attempts.near_misses": "near_misses",
        "teach.attempts.pairs": "improvements ranked_attempts",
        "teach.conditioning": "conditioned refinements",
        "teach.cooperating": "cooperated",
        "teach.correctors": "corrections improving_pairs",
        "teach.critics": "critic_lessons reviews",
        "teach.demonstrations": "demonstrations expert_steps",
        "teach.difficulty": "by_difficulty",
        "teach.engagement": "engaging",
        "teach.experience": "experience",
        "teach.follow_ups": "approved",
        "teach.foresight": "foreseen simulations world_lessons",
        "teach.forking": "against_expert segments step_controlled step_negatives",
        "teach.grading": "graded_pairs",
        "teach.hints": "culprits",
        "teach.labelling": "grounded_labels summaries up_to_closure",
        "teach.meta_rewarding": "meta_rewarding",
        "teach.mutual": "after_over_before best_over_worst",
        "teach.notes": "commented",
        "teach.pairing": "corrected siblings",
        "teach.refining": "refined",
        "teach.reflecting": "spliced taken_over",
        "teach.review_credit": "advice_pairs improvement requests reweighted vindicated",
        "teach.revising": "better_revisions recoveries revisions",
        "teach.reweighting": "by_token by_turn",
        "teach.scoping": "scoped",
        "teach.selecting": "good_steps successes successful unsuccessful",
        "teach.self_critique": "critiques",
        "teach.synthesising": "like_the_seeds",
        "transforms.filters": "informative mask_truncated most_varied overlong resample_on_correct",
    },
    "credit": {
        "credit.dense": "gigppo spa stepsearch steptool",
        "credit.gains": "dense_grpo render_progress",
        "credit.graph": "graph",
        "credit.implicit": "istar prime",
        "credit.judged": "banked capo graded ppr spark",
        "credit.likelihood": "a2tgpo igpo siop tips",
        "credit.matching": "matchtir",
        "credit.measured": "grad2reward pav penalised",
        "credit.reinforce": "reinforce_pp reinforce_pp_baseline",
        "credit.relative": "gigpo grpo",
        "credit.shaping": "best_turn g_ra redistribute step_pruner t2spo ufo waypoints worst_turn",
        "credit.shell": "a3",
        "credit.tokenwise": "attrimem token_returns",
        "credit.tree": "at2po fr3e murphy portool tl_grpo",
        "credit.turns": "coach ctc_grpo gtpo mapo mt_grpo multi_signal",
        "credit.value": "ac_flow bilevel_gae gae_token gae_turn vineppo",
        "credit.verdicts": "mosaic tp_grpo vsrm",
        "teach.attempts.scores": "attempt_returns",
    },
}

PARTS: dict[str, dict[str, str]] = {
    kind: {
        name.partition("=")[0]: f"perstep.{module}:{name.rpartition('=')[2]}"
        for module, names in modules.items()
        for name in names.split()
    }
    for kind, modules in _BY_MODULE.items()
}
PARTS["judge"] |= {name: name for name in JUDGES}  # which also work outside a recipe
