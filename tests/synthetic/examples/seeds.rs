//! Writes first inputs for the fuzz targets that the generators drive: `seeds CORPUS_FOLDER`.

use std::path::PathBuf;
use std::{env, fs, io};

use unspool_synthetic::{Dice, arm_table_seed, table_seed};

fn main() -> io::Result<()> {
    let corpus = PathBuf::from(
        env::args_os()
            .nth(1)
            .ok_or(io::Error::other("name the corpus folder"))?,
    );
    for seed in 0..40 {
        let noise = Dice::noise(seed, 800);
        let tables = table_seed(&mut Dice::new(&noise));
        let arm_tables = arm_table_seed(&mut Dice::new(&noise));
        // These targets take their input for changes to something well-formed.
        let changes = [&[seed as u8], &noise[..3 * (seed as usize / 10)]].concat();
        for (target, input) in [
            ("walk", &noise[..]),
            ("mappings", &noise[..100]),
            ("cfi", &tables),
            ("exidx", &arm_tables),
            ("perf_records", &noise),
            ("perf_file", &changes),
            ("gopclntab", &changes),
        ] {
            fs::create_dir_all(corpus.join(target))?;
            fs::write(corpus.join(target).join(format!("seed-{seed}")), input)?;
        }
    }
    Ok(())
}
