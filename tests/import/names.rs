//! Finding the model and the optimizer among the keys.

use super::{Place, assert_has};

/// A checkpoint with these keys. `KEY:` stands for the moments and step count of a parameter.
fn with_keys(keys: &str) -> Place {
    let expand = |key: &str| match key.strip_suffix(':') {
        Some(param) => {
            ["exp_avg", "exp_avg_sq", "step"].map(|part| format!("{param}.{part}")).to_vec()
        }
        None => vec![key.into()],
    };
    let keys = Vec::from_iter(keys.split(' ').flat_map(expand));
    let values = Vec::from_iter((0..keys.len()).map(|index| [index as f32]));
    Place::with_tensors(keys.iter().zip(&values).map(|(key, value)| (&**key, &value[..])))
}

/// The names of the weights, each with a colon if it has moments.
#[track_caller]
fn imported(keys: &str, flags: &str) -> String {
    let place = with_keys(keys);
    place.import("dcp", flags).lines();
    let tensors = place.tensors();
    let name = |key: &String| {
        let name = key.strip_prefix("model ")?;
        let has_moments = tensors.contains_key(&format!("optimizer-exp_avg {name}"));
        Some(format!("{name}{}", if has_moments { ":" } else { "" }))
    };
    Vec::from_iter(tensors.keys().filter_map(name)).join(" ")
}

#[test]
fn the_usual_prefixes_and_wrappers_are_found() {
    for (keys, names) in [
        ("model.a.weight model.mean optim.state.a.weight:", "a.weight: mean"),
        ("a.weight optimizer.state.a.weight: train_state.tokens", "a.weight:"),
        ("my.net.a.weight rng my.adam.state.a.weight:", "a.weight:"),
        ("state.model.state.weight state.optimizers.AdamW.state.state.weight:", "state.weight:"),
        ("model.a.weight ema.a.weight opt.state.a.weight:", "a.weight:"),
        ("a.weight ema.a.weight opt.state.a.weight:", "a.weight:"),
        ("model.module.a.weight opt.state.a.weight:", "a.weight:"),
        ("model._orig_mod.module.a.weight opt.state.module._orig_mod.a.weight:", "a.weight:"),
        ("model.0._checkpoint_wrapped_module.weight opt.state.0.weight:", "0.weight:"),
        ("model.a.module.weight model.module.weight", "a.module.weight module.weight"),
        ("model.model.norm.weight model.lm_head.weight rng", "lm_head.weight model.norm.weight"),
        ("model.norm.weight lm_head.weight", "lm_head.weight model.norm.weight"),
        ("model.embed_tokens.weight", "model.embed_tokens.weight"),
        ("model.a.weight optim.state.a.weight.momentum_buffer", "a.weight"),
    ] {
        assert_eq!(imported(keys, "--lr 1"), names, "{keys}");
    }
}

#[test]
fn what_is_ambiguous_is_refused_until_a_flag_says() {
    let two = "g.a.weight d.b.weight opt_g.state.a.weight: opt_d.state.b.weight:";
    with_keys(two).assert_refused(
        "dcp",
        "",
        r#"["opt_d.", "opt_g."]; choose one with --optimizer"#,
    );
    assert_eq!(imported(two, "--optimizer opt_d --lr 1"), "b.weight:");
    assert_eq!(imported(two, "--weights g. --weights-only"), "a.weight");
    with_keys(two).assert_refused("dcp", "--optimizer opt", "its keys begin with [\"d.b.\"");
    with_keys(two).assert_refused(
        "dcp",
        "--optimizer opt_d --weights x",
        "has no weights under \"x.\"",
    );
    with_keys(two).assert_refused(
        "dcp",
        "--optimizer opt_d --weights g",
        "no such weight under \"g.\"",
    );

    let copies = "actor.a.weight target.a.weight opt.state.a.weight:";
    with_keys(copies).assert_refused("dcp", "--lr 1", "choose one with --weights");
    assert_eq!(imported(copies, "--weights actor --lr 1"), "a.weight:");
    assert_eq!(imported("model.a.weight", "--weights="), "model.a.weight");
    assert_eq!(
        imported(
            "a.weight b.weight opt.state.a.weight: opt.state.b.weight:",
            "--leave-out a --lr 1"
        ),
        "b.weight:"
    );

    for (keys, words) in [
        ("model.a.weight optim.state.0:", "numbers its parameters"),
        ("a optim.state.a.exp_avg", "has no \"optim.state.a.exp_avg_sq\""),
        ("a optim.state.a.exp_avg optim.state.a.exp_avg_sq", "has no \"optim.state.a.step\""),
        ("a _orig_mod.a", "both with and without a wrapper"),
    ] {
        with_keys(keys).assert_refused("dcp", "--lr 1", words);
    }
    with_keys("a").assert_refused("dcp", "--heads 2", "--heads is only for torchtitan's Llama");
    with_keys("a").assert_refused("dcp", "--lr nan", "--lr must be finite");
}

#[test]
fn weights_are_tied_only_if_they_are_equal() {
    let (same, other) = (&[1.0, 2.0][..], &[1.0, 3.0][..]);
    let state = [
        ("opt.state.a.exp_avg", other),
        ("opt.state.a.exp_avg_sq", other),
        ("opt.state.a.step", &[4.0]),
    ];
    let place =
        Place::with_tensors([("a", same), ("b", same), ("c", other)].into_iter().chain(state));
    assert_has(&place.import("dcp", "--tie a=b --lr 1").stdout, "a is tied to b");
    let names = Vec::from_iter(place.tensors().into_keys());
    assert_eq!(names, ["model b", "model c", "optimizer-exp_avg b", "optimizer-exp_avg_sq b"]);
    place.assert_refused("dcp", "--tie a=c --lr 1", "does not tie \"a\" to \"c\"");
    place.assert_refused("dcp", "--tie a=d --lr 1", "--tie names \"d\"");

    let place =
        Place::with_tensors([("lm_head.weight", same), ("model.embed_tokens.weight", other)]);
    place.import("dcp", "").lines();
    assert_eq!(place.tensors().len(), 2);
}
