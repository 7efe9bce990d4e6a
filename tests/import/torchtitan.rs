//! torchtitan's Llama.

use std::fs;

use safetensors::SafeTensors;

use super::{Place, assert_has};

/// Its weights have q, k and v apart, and its moments have them fused.
#[test]
fn weights_and_moments_are_those_of_torchtitan_s_own_adapter() {
    let place = Place::with("titan");
    let said = place.assert_exact("dcp", "--heads 4");
    assert_has(&said, "  11 with rate 0.005, betas 0.9 and 0.95, eps 1e-6, weight decay 0.1\n");
    assert_has(
        &said,
        "  optimizer.param_groups.*.fused (9 entries)\n  train_state.ntokens_seen\nstep 3 ",
    );
    place.assert_refused("dcp", "", "give --heads");
    for heads in [0, 1, 3, 16] {
        place.assert_refused("dcp", &format!("--heads {heads}"), "check --heads");
    }
    place.import("dcp", "--keep-names --weights-only").lines();
    assert!(place.tensors().contains_key("model layers.0.attention.qkv_linear.wq.weight"));
}

#[test]
fn the_names_and_fusions_of_other_releases_are_converted() {
    let rows = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0];
    let shapes = [
        ("tok_embeddings.weight", vec![8, 1]),
        ("output.weight", vec![4, 2]),
        ("freqs_cis", vec![8]),
        ("layers.0.attention.wo.weight", vec![1, 8]),
        ("layers.0.attention.wq.weight", vec![8, 1]),
        ("layers.0.feed_forward.w13", vec![4, 2, 1]),
        ("layers.1.feed_forward.w13.weight", vec![8, 1]),
        ("layers.2.feed_forward.w13.weight", vec![2, 4, 1]),
        ("layers.0.attention.q_norm.weight", vec![8]),
    ];
    let place = Place::with_tensors([]);
    place.write_shard(
        "model.safetensors",
        shapes.map(|(key, shape)| (key, shape, &rows[..])),
        None,
    );
    place.assert_refused(
        "dcp",
        "--heads 2",
        "its Llama has no \"layers.0.attention.q_norm.weight\"",
    );
    assert_has(
        &place.import("dcp", "--heads 2 --leave-out layers.0.attention.q_norm").stdout,
        "  freqs_cis\n",
    );

    let bytes = fs::read(place.result().join("model-00001-of-00001.safetensors")).unwrap();
    let found = SafeTensors::deserialize(&bytes).unwrap();
    for (name, rows) in [
        ("lm_head", &[0_u8, 1, 2, 3, 4, 5, 6, 7][..]),
        ("model.layers.0.self_attn.q_proj", &[0, 2, 1, 3, 4, 6, 5, 7]),
        ("model.layers.0.mlp.gate_proj", &[0, 2, 4, 6]),
        ("model.layers.1.mlp.up_proj", &[1, 3, 5, 7]),
        ("model.layers.2.mlp.up_proj", &[4, 5, 6, 7]),
    ] {
        let expected = Vec::from_iter(rows.iter().flat_map(|&row| f32::from(row).to_le_bytes()));
        assert_eq!(found.tensor(&format!("{name}.weight")).unwrap().data(), expected, "{name}");
    }
}
