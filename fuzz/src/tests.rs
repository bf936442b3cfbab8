//! A quick and blind stand-in for libFuzzer.

use fastrand::Rng;

const ROUNDS: usize = 1500;

pub fn damage(seeds: Vec<Vec<u8>>, run: fn(&[u8]) -> usize) {
    for (number, seed) in seeds.iter().enumerate() {
        assert!(run(seed) > 0, "nothing is found in seed {number}");
    }
    let (mut random, mut still_read) = (Rng::with_seed(1), 0);
    for round in 0..ROUNDS {
        let mut input = seeds[round % seeds.len()].clone();
        // This chooses the consumer, or whatever else a target has to choose.
        input[0] = random.u8(..);
        for _ in 0..random.usize(1..6) {
            mutate(&mut input, &mut random);
        }
        still_read += usize::from(run(&input) > 0);
    }
    assert!(still_read > ROUNDS / 50, "only {still_read} damaged inputs got past the first checks");
}

fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    let mut stretch = || {
        let start = random.usize(..input.len());
        start..input.len().min(start + random.usize(1..12))
    };
    let (here, elsewhere) = (stretch(), stretch());
    match random.u8(..8) {
        0 => input[here].fill(0xff),
        1 if here.start > 0 => drop(input.drain(here)),
        2 => drop(input.splice(here, input[elsewhere].to_vec())),
        3 | 4 => input[here.start] = random.u8(..40),
        5 => input[here.start] = b"(){}<>,\"'\\-.9e\n"[random.usize(..15)],
        _ => input[here.start] ^= 1 << random.u8(..8),
    }
}
