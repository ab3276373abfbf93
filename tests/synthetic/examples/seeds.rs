//! Writes first inputs for the fuzz targets that the generators drive: `seeds CORPUS_FOLDER`.

use std::path::PathBuf;
use std::{env, fs, io};

use unspool_synthetic::{Dice, table_seed};

fn main() -> io::Result<()> {
    let corpus = PathBuf::from(
        env::args_os()
            .nth(1)
            .ok_or(io::Error::other("name the corpus folder"))?,
    );
    for seed in 0..40 {
        let noise = Dice::noise(seed, 800);
        let tables = table_seed(&mut Dice::new(&noise));
        for (target, input) in [
            ("walk", &noise[..]),
            ("mappings", &noise[..100]),
            ("cfi", &tables),
        ] {
            fs::create_dir_all(corpus.join(target))?;
            fs::write(corpus.join(target).join(format!("seed-{seed}")), input)?;
        }
    }
    Ok(())
}
