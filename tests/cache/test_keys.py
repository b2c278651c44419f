from hetero_moe.cache.sequence import Media, Sequence


def keys(*media):
    sequence = Sequence(0, [7] * 384, media=media)
    return [sequence.key(page) for page in range(3)]


def test_an_image_is_part_of_every_key_from_its_first_page_on():
    plain, cat, dog = keys(), keys(Media(b"cat", 130, 140)), keys(Media(b"dog", 130, 140))
    assert plain[0] == cat[0] == dog[0] and len({*plain[1:], *cat[1:], *dog[1:]}) == 6
    assert cat == keys(Media(b"cat", 130, 140)) != keys(Media(b"cat", 131, 141))
