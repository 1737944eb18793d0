"""The same photos in each form that potstill reads. A photo is a name, a class and the file's bytes."""

import io
import json
import tarfile
import zipfile

CLASSES = ("blue", "green", "red")


def jpeg(seed, colour="red"):
    from tests.support import photo  # It imports PyTorch, which would disturb a benchmark of serving.

    file = io.BytesIO()
    photo(seed, colour, size=(48, 36)).save(file, "JPEG")
    return file.getvalue()


def some_photos(count):
    return [(f"{at:03}.jpg", CLASSES[at % 3], jpeg(at, CLASSES[at % 3])) for at in range(count)]


def write_folder(folder, photos):
    for name, label, content in photos:
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / name).write_bytes(content)
    return folder


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


def class_folders(photos, top=""):
    return {f"{top}{label}/{name}": content for name, label, content in photos}


def write_shards(folder, photos, count=3, suffix=".tar"):
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(count):
        files = {}
        for name, label, content in photos[shard * len(photos) // count : (shard + 1) * len(photos) // count]:
            files |= {name: content, f"{name[:-4]}.json": json.dumps({"label": label}).encode()}
        write_tar(folder / f"shard-{shard:03}{suffix}", files)
    return folder


def write_parquet(path, photos, rows_per_group=7, **columns):
    """As Hugging Face's `datasets` writes it."""
    import pyarrow as pa
    from pyarrow.parquet import write_table

    classes = sorted({label for _, label, _ in photos if label}, reverse=True)
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    images = [{"bytes": content, "path": name} for name, _, content in photos]
    labels = [classes.index(label) if label else -1 for _, label, _ in photos]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_table(
        pa.table({"image": images, "label": labels, **columns}, metadata=metadata), path, row_group_size=rows_per_group
    )
    return path


def every_kind(folder, photos, web, s3):
    """The photos as each kind of source. `web` must serve `folder`, and `s3` must have a bucket named so."""
    import pandas
    import polars

    local = write_folder(folder / "photos", photos)
    names = list(class_folders(photos))
    labels = [label for _, label, _ in photos]
    signed = [f"{web.url}/photos/{name}?X-Amz-Signature=hushhush" for name in names]
    polars.DataFrame({"url": signed, "label": labels}).write_csv(folder / "urls.csv")
    s3.pipe({f"bucket/photos/{name}": content for name, content in class_folders(photos).items()})
    return {
        "folder": local,
        "zip": write_zip(folder / "photos.zip", class_folders(photos, "photos/")),
        "shards": write_shards(folder / "shards", photos),
        "Parquet": write_parquet(folder / "photos.parquet", photos),
        "frame": pandas.DataFrame({"file": [str(local / name) for name in names], "label": labels}),
        "S3": "s3://bucket/photos",
        "URLs": f"{web.url}/urls.csv?token=hushhush",
    }
